"""The KV cache: what each layer keeps, the manager that allocates it, and the adapter to transformers' `Cache`."""
