"""Upstream's services under supervision: the channel, the processes and agreement between ranks."""
