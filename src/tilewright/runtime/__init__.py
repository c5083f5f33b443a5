"""What every op needs at run time: device facts, backend choice and kernel launches."""
