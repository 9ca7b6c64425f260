"""What the kinds of column are built from: parsing numbers and dates, and matching text against a vocabulary."""
