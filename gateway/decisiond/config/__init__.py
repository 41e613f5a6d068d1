"""The operator's configuration: its schema, how it is read, and the keys that it names."""
