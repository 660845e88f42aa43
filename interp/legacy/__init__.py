"""What tools called before there were families. Each module goes once its last user has moved."""
