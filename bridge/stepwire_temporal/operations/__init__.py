"""What an operator sees of a worker or a gateway: metrics, logs, traces and build ids."""
