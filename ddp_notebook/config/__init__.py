"""From the user's settings to a plan: devices, backend and environment for each rank."""
