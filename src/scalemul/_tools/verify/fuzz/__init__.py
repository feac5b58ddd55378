"""`scalemul verify --random`: seeded random problems, through the public calls."""
