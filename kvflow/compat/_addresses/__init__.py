"""Memory that is known by raw addresses: transfers for the two engines, and values for the two stores."""
