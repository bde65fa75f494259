"""Times every feature through every interface, each against what it should cost, and lists the worst gaps."""
