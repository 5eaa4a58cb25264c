"""The inline job as a service: standing by, and saying how it is."""
