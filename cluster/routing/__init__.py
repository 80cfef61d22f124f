"""Which replica gets a request, and what the front and a replica say to each other."""
