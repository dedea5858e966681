"""Number formats, numerical constants, strides and argument checks. Imports no other part of isonorm."""
