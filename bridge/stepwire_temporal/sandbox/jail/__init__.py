"""What confines a guest: its files, its namespaces, its system calls and its limits."""
