"""The worker process, which holds one model. The gateway imports only `decisiond_worker.protocol`."""
