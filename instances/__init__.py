"""The instance families and named epilogues that ship, as TOML."""
