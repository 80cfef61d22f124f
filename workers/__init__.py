"""One replica, token ids in and token ids out. Nothing here knows Ray, HTTP or ZeroMQ."""
