"""RemoteLog, and the server that gathers the logs of many processes."""
