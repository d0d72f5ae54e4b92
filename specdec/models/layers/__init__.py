"""The layers that families are made of, written against `hal`'s ops."""
