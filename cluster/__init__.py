"""The front and the fleet: HTTP, text, routing and Ray actors. Nothing here holds a tensor."""
