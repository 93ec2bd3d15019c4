"""HTTP with no policy in it: byte streams, HTTP/1.1 on those, server-sent events, and one spelling for each URL."""
