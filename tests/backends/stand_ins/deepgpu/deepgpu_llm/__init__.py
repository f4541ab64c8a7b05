"""By the vendor's guide, since there is no source to read."""
