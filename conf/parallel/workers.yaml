defaults:
  - _common
  - _self_

name: workers  # several Ray workers, each with its own slots and copy of the policy
