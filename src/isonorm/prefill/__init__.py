"""`isonorm prefill`: whole and chunked prefill of a real model, unpatched and patched."""
