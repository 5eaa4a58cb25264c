"""Checks the promises from the topics alone. It reads keys as the job does, and judges by code of its own."""
