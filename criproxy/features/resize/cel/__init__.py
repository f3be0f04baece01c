"""CEL for resize rules. Only `program` knows the library, and it is imported when a policy has a rule."""
