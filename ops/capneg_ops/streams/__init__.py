"""Look after the streams as wholes: their replicas, their backup and their restoration."""
