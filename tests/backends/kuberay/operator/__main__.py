import sys
import time
import traceback

from tests.backends.kuberay.operator import clusters, jobs, objects

while True:
    for kind in ("RayJob", "RayCluster"):
        for each in objects.find(kind):
            try:
                jobs.reconcile(each, float(sys.argv[1])) if kind == "RayJob" else clusters.reconcile(each)
            except Exception:
                traceback.print_exc()
    time.sleep(1)
