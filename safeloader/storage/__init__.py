"""Reading and writing files, with no knowledge of pipelines: archives, remote streams, retries and caches."""
