"""Does the model answer as its evidence says, and can an adapter make it?"""
