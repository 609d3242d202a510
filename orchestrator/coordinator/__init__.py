"""The coordinator: it schedules tasks, retries lost ones, and gathers the members."""
