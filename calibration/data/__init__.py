"""Where rows come from: a bundle's generator or a labelled folder, and how they are degraded."""
