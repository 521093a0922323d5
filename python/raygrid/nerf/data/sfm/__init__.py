"""Structure from motion, through pycolmap: poses for photos or a video that have none."""
