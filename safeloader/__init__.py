"""safeloader"""
