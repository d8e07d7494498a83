"""What a Classifier is made of: reading a user's images, and running a method on them."""
