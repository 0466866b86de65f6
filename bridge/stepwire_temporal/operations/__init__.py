"""What an operator sees of a worker or a gateway: metrics, traces and build ids."""
