"""The settings that keep weights and batches out of Ray's object store.

When a raylet is lost, Ray at once ends a process that has an object in its store, before the job can save.
"""

INLINE_BYTES = 64 * 2**20
INLINE_VARIABLE = "RAY_max_direct_call_object_size"
INLINE_SETTINGS = {
    INLINE_VARIABLE: str(INLINE_BYTES),
    "RAY_task_rpc_inlined_bytes_limit": str(2 * INLINE_BYTES),
}
