defaults:
  - _common
  - _remote
  - _self_

name: ray  # a running Ray cluster, through its Jobs API
autoscaling: auto  # whether more nodes can come; auto: if KubeRay or `ray up` started the head
