"""The code that runs inside a guest. The host trusts nothing that it says."""
