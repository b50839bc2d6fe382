from sparse_kv.tools.bench.workloads import HEAD_DIM, KV_HEADS, Q_HEADS, median_seconds

__all__ = ["HEAD_DIM", "KV_HEADS", "Q_HEADS", "median_seconds"]
