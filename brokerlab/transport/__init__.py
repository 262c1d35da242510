"""What producers and consumers share: addresses, connections and an event's form on the wire."""
