"""What a result says, as sentences and as the data of figures. Each analysis adds its own."""
