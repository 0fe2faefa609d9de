"""Reading slides: file formats, scale, tissue masks, the tile grid and tile pixels."""
