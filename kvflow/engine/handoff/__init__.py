"""Offers and reservations: who holds the blocks, and until when."""
