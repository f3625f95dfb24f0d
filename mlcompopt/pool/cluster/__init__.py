"""The pool on a Ray cluster: a LocalWorkerPool on each node, and one queue in the driver."""
