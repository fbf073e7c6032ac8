//go:build !race

package soft

func raceSync() {}
