"""Works out what each operation must follow, submits it, and wakes those who await it."""
