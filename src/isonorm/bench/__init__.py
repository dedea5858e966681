"""`isonorm bench`: timings of every operation against a memory copy and baseline implementations."""
