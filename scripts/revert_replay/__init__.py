"""Measures how many real commits can be reverted from under later ones."""
