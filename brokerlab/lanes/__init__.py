"""Each lane's topology, and the Topic that gives every lane one interface."""
