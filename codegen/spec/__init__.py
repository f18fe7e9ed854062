"""What a kernel is, as data: dtypes, targets, instructions, operations, instances and their records."""
