"""The replicas behind the router: placing, starting, watching and restarting their ranks."""
