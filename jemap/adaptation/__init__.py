"""The work behind profiles: enrolling, classifying and exporting."""
