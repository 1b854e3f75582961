class Rig:
    pass
