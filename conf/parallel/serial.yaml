defaults:
  - _common
  - _self_

name: serial  # one env in the launcher's own process, for the debugger
