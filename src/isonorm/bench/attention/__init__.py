"""`isonorm bench --attention`: paged attention, its backward pass and token log-probabilities."""
